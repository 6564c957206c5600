import unittest

import prices
import receipt


class Price(unittest.TestCase):
    def test_ten_percent_off(self):
        self.assertEqual(prices.discounted(1000, 10), 900)


class Receipt(unittest.TestCase):
    def test_ten_percent_saved(self):
        self.assertEqual(receipt.savings(1000, 10), "You saved 100 cents")
