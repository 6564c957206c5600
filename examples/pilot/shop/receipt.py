def savings(cents, percent):
    return f"You saved {cents * percent} cents"
