"""`kvhal size`: works out how much room the prompts of a model take."""
