"""Reads prompts, demonstrations and preferences from files, hub data sets and tables in memory."""
