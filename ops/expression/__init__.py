"""Small typed expressions, such as a mask's rule. Ops take them as text, which is only parsed."""
