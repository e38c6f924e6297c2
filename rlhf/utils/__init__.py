"""Small pieces that several packages use."""
