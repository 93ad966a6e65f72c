"""Debian's Chromium, headless and cut off from the network."""

from selenium import webdriver


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = "/usr/bin/chromium"
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", *offline):
        options.add_argument(argument)
    options.add_argument("--window-size=1200,900")
    return webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver"))
