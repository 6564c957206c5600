from prices import tax


def shipping(cents):
    return 500


def calc(lines):
    cents = sum(price * count for price, count in lines)
    return cents + tax(cents) + shipping(cents)
