"""From a user's files to a graph and its scaled features."""
