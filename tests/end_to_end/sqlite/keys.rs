use crate::support::*;

const INVOICES: &str = "
    create table invoice (id serial primary key, name text);
    create table line (invoice int references invoice on delete cascade, n int, amount int, primary key (invoice, n))";

#[tokio::test]
async fn a_row_that_is_edited_while_it_is_sent_gets_its_key_together_with_its_references() {
    let (db, wake) = writable(INVOICES).await;
    let device = Device::synced(wake.port).await;
    device.run(
        "create table pin (invoice references Invoice); create table mark (a, b, foreign key (a, b) references line);
         insert into invoice (name) values ('first'); insert into line (invoice, n) select id, 1 from invoice;
         insert into pin select id from invoice; insert into mark select invoice, n from line;
         create table arrived (id); create trigger arrive after insert on pgwake_held_line begin insert into arrived values (1); end",
    );
    // As the line comes back from the server, the invoice turns out to differ from what was sent.
    device.run(
        "create trigger meanwhile after insert on arrived begin
             update pgwake_claims_invoice set v2 = 'older' where has_base;
         end",
    );
    assert_mentions(&device.sync().await, "2 sent, 0 received, 0 conflicts; 1 not sent yet");
    let keys = "select id, line.invoice, pin.invoice, a from invoice, line, pin, mark";
    assert_eq!(device.query(keys), [json!([1, 1, 1, 1])]);
    assert_mentions(&device.sync().await, "1 sent, 0 received, 0 conflicts");
    device.assert_equals(&db, "invoice line").await;
}

#[tokio::test]
async fn the_servers_own_keys_may_grow_into_the_provisional_ones_and_beyond() {
    let (db, wake) = writable(
        "create table small (id smallserial primary key, name text); create table child (id int primary key, small smallint references small);
         create table large (id bigserial primary key, name text); select setval('large_id_seq', 9100000000000000000); insert into large default values",
    )
    .await;
    let device = Device::synced(wake.port).await;
    device.run("insert into small (name) values ('early')");
    device.sync().await;
    db.run("select setval('small_id_seq', 29999); insert into small (name) values ('real')").await;
    device.sync().await;
    // The server gives each new row the key that the next one has here.
    db.run("select nextval('small_id_seq'), nextval('large_id_seq')").await;
    device.run(
        "update small set name = 'edited' where id = 30000; insert into child (id, small) values (0, 30000);
         insert into small (name) values ('a'), ('b'), ('c'); insert into child (id, small) select id, id from small where id > 30000;
         insert into large (name) values ('a'), ('b')",
    );
    assert_mentions(&device.sync().await, "10 sent, 0 received, 0 conflicts");
    assert_eq!(
        db.value(
            "select json_agg(name order by child.id) from child join small on small.id = small"
        )
        .await,
        json!(["edited", "a", "b", "c"])
    );
    assert_eq!(
        db.value("select max(id) = (select last_value from large_id_seq) from large").await,
        true
    );
    assert_eq!(
        db.value("select json_agg(name order by id) from large").await,
        json!([null, "a", "b"])
    );
    device.assert_equals(&db, "small child").await;
}

#[tokio::test]
async fn an_edit_whose_key_no_longer_fits_its_type_is_a_conflict() {
    let (db, wake) =
        writable("create table note (id text primary key); insert into note values ('1')").await;
    let device = Device::synced(wake.port).await;
    device.run("insert into note (id) values ('abc'), ('2')");
    db.run("alter table note alter id type int using id::int").await;
    assert_mentions(&device.sync().await, "1 sent");
    assert_eq!(device.conflicts(), ["note insert schema"]);
    device.assert_equals(&db, "note").await;
}
