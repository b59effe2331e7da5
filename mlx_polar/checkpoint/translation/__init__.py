"""Turn a folder as transformers wrote it into what mlx-lm expects, and see that it was taken."""
