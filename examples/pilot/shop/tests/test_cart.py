import unittest

import cart


class Cart(unittest.TestCase):
    def test_a_small_order_pays_tax_and_shipping(self):
        self.assertEqual(cart.calc([(500, 2)]), 1570)
