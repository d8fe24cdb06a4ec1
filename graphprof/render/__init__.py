"""Writing views as text, pages, sheets and pictures."""
