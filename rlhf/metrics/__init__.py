"""This package turns episodes into metrics, and shows metrics in the terminal."""
