"""Pretrained image and text models, from Hugging Face or a folder, and the rows that they take."""
