-- To make shop.db again: rm shop.db && sqlite3 shop.db < shop.sql
PRAGMA page_size = 512;
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, city TEXT NOT NULL);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER NOT NULL REFERENCES customers, cents INTEGER, status TEXT);
CREATE TABLE refunds (id INTEGER PRIMARY KEY, order_id INTEGER NOT NULL REFERENCES orders, cents INTEGER, note TEXT);
INSERT INTO customers VALUES (1, 'Ada Okafor', 'Leeds'), (2, 'Ben Ruiz', 'York');
INSERT INTO orders VALUES (101, 1, 2450, 'paid'), (102, 1, 900, 'shipped'), (103, 2, 1200, 'paid');
