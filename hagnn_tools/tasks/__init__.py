"""What training may see, its loss, its scores and their baselines."""
