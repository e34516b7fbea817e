"""What fork gave for free: worker info, random streams and a dataset of one's own."""
