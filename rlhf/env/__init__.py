"""The text environment turns prompts into token ids, and sampled ids back into text."""
