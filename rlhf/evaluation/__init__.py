"""This package measures the policy on held-out prompts."""
