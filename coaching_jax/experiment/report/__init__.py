"""`coaching report`: one HTML file, which loads nothing and runs no script, for one run or several."""
