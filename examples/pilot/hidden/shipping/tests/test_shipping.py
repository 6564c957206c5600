import unittest

import cart


class Shipping(unittest.TestCase):
    def test_it_is_free_from_fifty(self):
        self.assertEqual([cart.shipping(4999), cart.shipping(5000)], [500, 0])
