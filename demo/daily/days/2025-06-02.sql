create table customers (id integer primary key, name text, city text, updated_at timestamp);
create table orders (id integer primary key, customer_id integer, amount integer, updated_at timestamp);
create table tmp_baskets (customer_id integer, item text);

insert into customers values (1, 'Early Bird', 'Leeds', '2025-06-02 09:00'), (2, 'Inkwell', 'York', '2025-06-02 10:00');
insert into orders values (1, 1, 40, '2025-06-02 09:05'), (2, 2, 25, '2025-06-02 10:05'), (3, 2, 15, '2025-06-02 16:30');
