"""Model families, their parallel forward pass, and their files."""
