"""What is minimised: the loss of the residuals, the penalty and further terms."""
