"""What is a model, where the models inside it are, and what to call them."""
