"""All that knows files."""
