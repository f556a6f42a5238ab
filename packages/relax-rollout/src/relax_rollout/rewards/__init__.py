"""Score samples with a built-in reward, a reward server, a judge, the user's own function or a sum of them."""
