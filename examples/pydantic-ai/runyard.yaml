extensions: [shop.py]
