"""The model files' numbers, sooner. It runs only while those files are as released."""
