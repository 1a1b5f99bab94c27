"""`eqtrain check`: the promises and the speed, on whatever devices this machine has."""
