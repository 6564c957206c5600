def discounted(cents, percent):
    return cents - cents * percent


def tax(cents):
    return int(cents * 0.07)
