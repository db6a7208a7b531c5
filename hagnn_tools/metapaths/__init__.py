"""Meta-paths as text, their counts and costs, and how they are chosen."""
