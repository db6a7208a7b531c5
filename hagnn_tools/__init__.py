"""What serves the commands. The models are in hagnn.py and msgcn.py."""
