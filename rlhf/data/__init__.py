"""Files and in-memory data sets → prompts."""
