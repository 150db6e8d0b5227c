"""The parts of the language-model recipe: its text, its model and its loss."""
