"""What is done with fitted estimators: comparing, ranking, plotting and saving."""
