"""kvhal."""
