"""What happens to a sample between the data and the trainer. It needs neither Ray nor a clock."""
