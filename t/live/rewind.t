#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# The rewind: what it takes back, what it refuses, when it asks, and a manager that dies in it.

use lib 't/lib';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Rewind qw(await_full_strength depose_with kill_at_each_step random_rewinds rewind_of);

sub pair (%options) {
    my $box = cluster(gtid => 1, size => 2, %options);
    $box->write_config(repl_password => $box->repl_password);
    return ($box, $box->databases);
}

scenario 'mariadb: random transactions' => sub { random_rewinds([1], gtid => 1) };
scenario '8.4: random transactions, compressed, without GTIDs' =>
    sub { random_rewinds([2], software => '8.4', options => { binlog_transaction_compression => 1 }) };

my @TABLES = (
    'CREATE TABLE app.plain (id INT) ENGINE=MyISAM',
    'CREATE TABLE app.docs (id INT PRIMARY KEY, n INT, doc JSON)',
    'CREATE TABLE app.parts (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES app.docs (id) ON DELETE CASCADE)',
    q{INSERT INTO app.docs VALUES (1, 1, JSON_OBJECT('a', 1, 'b', REPEAT('x', 200)))},
    'INSERT INTO app.parts VALUES (1)',
);

my @OBSTACLES = (
    [mariadb => qr/app\.plain is not transactional/,                     'INSERT INTO app.plain VALUES (1)'],
    [mariadb => qr/app\.docs has a foreign key that cascades on delete/, 'DELETE FROM app.docs'],
    [mariadb => qr/is DDL.*CREATE TABLE app\.later/,                     'CREATE TABLE app.later (id INT)'],
    [mariadb => qr/logged as a statement/, q{SET binlog_format = 'STATEMENT'}, 'UPDATE app.docs SET n = n + 1'],
    [mariadb => qr/only some columns of app\.docs/, q{SET binlog_row_image = 'MINIMAL'}, 'UPDATE app.docs SET n = 5'],
    [
        mariadb => qr/is an XA transaction/,
        q{XA START 'x'}, 'UPDATE app.docs SET n = 6', map { "XA $_ 'x'" } qw(END PREPARE COMMIT)
    ],
    in_full(['8.4' => qr/app\.docs has a foreign key that cascades on delete/, 'DELETE FROM app.docs']),
    [
        '8.4' => qr/partial update of JSON/,
        q{SET binlog_row_value_options = 'PARTIAL_JSON'}, q{UPDATE app.docs SET doc = JSON_SET(doc, '$.a', 2)}
    ],
);

for my $obstacle (@OBSTACLES) {
    my ($software, $reason, @statements) = @$obstacle;
    scenario "$software: refused, $statements[-1]" => sub {
        my ($box, $primary) = pair(software => $software);
        $primary->sql(@TABLES);
        depose_with($box, $primary, sub { insert_rows(insert_rows($primary, 1)->sql(@statements), 1) });
        my @before = ($primary->checksums, $primary->binlog_position);
        my $rewind = rewind_of($box, $primary, '--yes');
        is $rewind->exit_code, 1, 'it is refused';
        like $rewind->output, qr/$reason.*--reseed/, 'by name, with the remedy';
        is_deeply [$primary->checksums, $primary->binlog_position], \@before, 'and nothing has changed';
    };
}

scenario 'without proof it shows what it would take back, and asks' => sub {
    my ($box, $primary) = pair();
    my $winner  = depose_with($box, $primary, sub { insert_rows($primary, 3) });
    my $monitor = $box->monitor->await_output(qr/stays fenced.*Clients may have been told.*--rewind/);
    like $box->regent('status')->stdout, qr/'regent rejoin \Q$primary\E --rewind'/, 'status names the command';
    like rewind_of($box, $primary, { input => "no\n" })->stdout,
        qr/(?:take back .*app\.writes: 1 insert.*){3}yes\/NO/s, 'which lists them';
    is $primary->value('SELECT COUNT(*) FROM app.writes'), 3, 'and after a no they are still there';

    is rewind_of($box, $primary, { input => "yes\n" })->exit_code, 0,       'a yes takes them back';
    is await_full_strength($box),                                  $winner, 'the cluster is whole';
    is_intact($box, primaries => [$winner], replicas => [$primary], rows => 0);
    my $rewound = ($box->history('rejoin'))[-1]{rewound};
    ok -s $rewound->{$_}, "the file '$_' is there" for qw(kept listing);
};

scenario 'a monitor does not take up a rewind that rested on a word, and was aborted' => sub {
    my ($box, $primary) = pair();
    depose_with($box, $primary, sub { insert_rows($primary, 3) });
    rewind_of($box, $primary, '--yes', { fault => 'KILL,Regent::Server::Rewinding::begin' });
    is $box->regent('abort', '--yes')->exit_code, 0, 'it is aborted';
    $box->monitor->await_output(qr/stays fenced.*Clients may have been told/);
    is $primary->value('SELECT COUNT(*) FROM app.writes'), 3, 'the rows are still there';
};

scenario 'a busy replica that does not log what it applies gets nothing twice' => sub {
    my ($box, $primary, $replica) = pair(each => { server2 => { log_slave_updates => 0, gtid_domain_id => 2 } });
    $primary->sql('CREATE TABLE app.keyless (id BIGINT)',
        'CREATE TRIGGER app.twin AFTER INSERT ON app.writes FOR EACH ROW INSERT INTO app.keyless VALUES (NEW.id)');
    $box->await_replicas($primary, $replica);
    $replica->sql(
        'INSERT INTO app.keyless VALUES (0)',
        'STOP SLAVE', 'CHANGE MASTER TO MASTER_DELAY = 2',
        'START SLAVE'
    );
    my $writer = $box->writer(2, pause => 0.002);
    $writer->await_acks(10);
    my $rewind = rewind_of($box, $replica, '--yes');
    is $rewind->exit_code,                 0, 'it is rewound, though it is always behind' or diag $rewind->output;
    is $replica->replication->{SQL_Delay}, 2, 'and keeps its delay';
    is_intact($box, writer => $writer, primaries => [$primary], replicas => [$replica]);
};

scenario 'a rewound server whose rows are not checked: stopped, and then all that is left' => sub {
    my ($box, $primary) = pair();
    my $winner = depose_with($box, $primary, sub { insert_rows($primary, 1) });
    rewind_of($box, $primary, '--yes', { fault => 'KILL,attach' });
    $primary->sql('STOP SLAVE');
    obey($box, join ' ', status_of($box)->{servers}[0]{notes}->@*);
    is_deeply status_of($box)->{servers}[0]{notes}, [], 'a rejoin starts it, and checks it';

    depose_with($box, $winner, sub { insert_rows($winner, 1) });
    rewind_of($box, $winner, '--yes', { fault => 'KILL,attach' });
    lose_host($primary);
    like $box->regent('failover', '--yes')->output, qr/rewound.*--accept-loss/, 'it is not promoted unasked';
    is $box->regent('failover', '--yes', '--accept-loss', '--json')->json->{verdict}{name}, 'unknown', 'but on a word';
    is_intact($box, primaries => [$winner], replicas => [], rows => 0);
};

scenario 'a row that differs afterwards keeps the server out of service' => sub {
    my ($box, $primary, $replica) = pair();
    insert_rows($primary, 1);
    depose_with($box, $primary, sub { $primary->sql(q{UPDATE app.writes SET body = 'lost'}) });
    $replica->local_sql(q{UPDATE app.writes SET body = 'drifted'});
    like rewind_of($box, $primary, '--yes')->output, qr/rows of app\.writes differ/, 'the check finds it';
    like $box->regent('status')->stdout,             qr/differ.*--reseed/,           'status says so';
    is $box->regent('switch', '--yes', '--to', "$primary")->exit_code, 1, 'it is not promoted';
    like $box->regent('rejoin', "$primary", { input => "yes\n" })->stdout, qr/differ.*trusted as it is.*yes.NO/s,
        'until the operator, warned, trusts it';
    is $box->regent('switch', '--yes', '--to', "$primary")->exit_code, 0, 'and then it is';
};

for my $software ('mariadb', in_full('8.4')) {
    scenario "$software: a replica's errant transactions are taken back" => sub {
        my ($box, $primary, $replica) = pair(software => $software);
        $box->await_replicas(insert_rows($primary, 2), $replica);
        $replica->unsealed('DELETE FROM app.writes');
        my $rewind = rewind_of($box, $replica, '--yes');
        is $rewind->exit_code, 0, 'it is rewound' or diag $rewind->output;
        is_intact($box, primaries => [insert_rows($primary, 1)], replicas => [$replica], rows => 3);
        unlike $box->regent('status')->stdout, qr/errant/, 'and is errant no more';
    };
}

scenario 'a manager that is killed in a rewind' => sub { kill_at_each_step(gtid => 1) };

done_testing;
