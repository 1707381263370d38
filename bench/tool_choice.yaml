# Requests for bench/tool_choice.py. The set is model-labelled: a model wrote each request and the call that answers it.
#
# A value must be equal, apart from case and outer spaces. `{has: [...]}` is for free text, which must hold each of
# those words. `{makes: N}` is for an expression, which must come to N. An argument that is left out has its default.
calculator:
  - ["What is 847 times 23?", {expression: {makes: 19481}}]
  - ["Split a bill of 186 euros evenly between 4 people.", {expression: {makes: 46.5}}]
  - ["I need 15% of 2340.", {expression: {makes: 351}}]
  - ["(312 + 88) / 16", {expression: {makes: 25}}]
  - ["whats the square root of 7569", {expression: {makes: 87}}]
  - ["We had 1200 inner tubes and sold 437 of them. How many are left?", {expression: {makes: 763}}]
order_status:
  - ["Where is order A-1042?", {order_id: A-1042}]
  - ["Hi, I bought a saddle last week and it still hasn't turned up. The order number is B-7731.", {order_id: B-7731}]
  - ["has C-0098 shipped yet", {order_id: C-0098}]
  - ["Not A-2210, that one arrived. Check A-2211 for me.", {order_id: A-2211}]
  - ["Wo ist meine Bestellung D-5150?", {order_id: D-5150}]
  - ["A customer is on the phone asking when her parcel comes. Her receipt says E-3306.", {order_id: E-3306}]
weather_forecast:
  - ["What's the weather like in Lisbon today?", {city: Lisbon, days: 1}]
  - ["Give me the 5-day forecast for Oslo.", {city: Oslo, days: 5}]
  - ["Do I need an umbrella in Manchester today?", {city: Manchester, days: 1}]
  - ["We ride out of Kyoto for the next three days. Will it be cold?", {city: Kyoto, days: 3}]
  - ["forecast buenos aires, one week", {city: Buenos Aires, days: 7}]
  - ["Quel temps fait-il à Lyon aujourd'hui ?", {city: Lyon, days: 1}]
convert_currency:
  - ["Convert 250 USD to EUR.", {amount: 250, source: USD, target: EUR}]
  - ["How much is 80 euros in Japanese yen?", {amount: 80, source: EUR, target: JPY}]
  - ["The supplier's invoice is for 1,499.50 Swiss francs. What is that in British pounds?", {amount: 1499.5, source: CHF, target: GBP}]
  - ["How many US dollars do I get for 600 Canadian dollars?", {amount: 600, source: CAD, target: USD}]
  - ["£45 in euros please", {amount: 45, source: GBP, target: EUR}]
  - ["Change two thousand Swedish kronor into Norwegian kroner.", {amount: 2000, source: SEK, target: NOK}]
send_email:
  - ["Email ana@example.com that her bike is ready for pickup.", {to: ana@example.com, body: {has: [bike, ready]}}]
  - ["Send a message to ops@example.org with the subject 'Outage' saying the till is down.", {to: ops@example.org, subject: Outage, body: {has: [till, down]}}]
  - ["Let j.okafor@example.net know that the meeting has moved to Thursday.", {to: j.okafor@example.net, body: {has: [Thursday]}}]
  - ["Write to billing@example.com and ask for a copy of invoice 5521.", {to: billing@example.com, body: {has: ["5521"]}}]
  - ["Thank mei@example.com for the 20 spare wheels, by email.", {to: mei@example.com, body: {has: [thank, wheels]}}]
  - ["Tell tom@example.org that order F-8080 will be two days late.", {to: tom@example.org, body: {has: [F-8080]}}]
