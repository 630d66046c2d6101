"""`coaching label`: a page in the user's browser, on which they label while a model learns."""
