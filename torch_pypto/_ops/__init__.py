"""What each op takes, returns and means, apart from any executor."""
