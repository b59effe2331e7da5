"""The jobs that the commands run."""
