#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

# What other tests rely on in the stand-in for ProxySQL. With PROXYSQL=/usr/bin/proxysql, the same of the real one.

use lib 't/lib';
use DBI;
use Test::More;
use Regent::Test;
use Regent::Test::ProxySQL;
use Regent::Test::Util qw(program run_or_die);

my $box = sandbox(software => $ARGV[0] // 'mariadb', size => 2, ssh => 0, gtid => 1);
my ($first, $second) = $box->databases;
my $proxy = Regent::Test::ProxySQL->start($box, writer => 10, reader => 20, follows_read_only => 1);
my ($host, $port) = split /:/, $proxy->admin_address;
my %name = map { $_->port => $_->name } $box->databases;

sub layout ($table = 'runtime_mysql_servers') {
    return join ', ',
        sort map { "$_->{hostgroup_id} $name{$_->{port}} $_->{status}" } $proxy->admin("SELECT * FROM $table");
}

sub becomes ($layout, $what) {
    return ok wait_until($what, sub { layout eq $layout or die layout }), $what;
}

sub set_status ($hostgroup, $status) {
    return $proxy->admin("UPDATE mysql_servers SET status = '$status' WHERE hostgroup_id = $hostgroup",
        'LOAD MYSQL SERVERS TO RUNTIME');
}

sub writer_pool () { return ($proxy->admin('SELECT * FROM stats_mysql_connection_pool WHERE hostgroup = 10'))[0] }

sub log_in ($password) {
    return DBI->connect("dbi:mysql:host=$host;port=$port", $proxy->user, $password, { PrintError => 0 });
}

sub error_of ($dbh, $sql) {
    return eval { $dbh->do($sql) } ? 0 : $dbh->err;
}
sub insert ($dbh) { state $id = 0; return error_of($dbh, 'INSERT INTO app.writes VALUES (' . ++$id . ', NULL)') }

subtest 'the admin port' => sub {
    ok !log_in('wrong') && DBI->err == 1045, 'refuses a wrong password';
    my @login = ("--host=$host", "--port=$port", '--user=' . $proxy->user, '--password=' . $proxy->password);
    like run_or_die(program('mariadb'), '--no-defaults', @login, '-Ne',
        'SELECT 1; SELECT max(weight) + 1 FROM mysql_servers'),
        qr/^1\n2\n/m, 'serves the command-line client';
    my $dbh = log_in($proxy->password);
    is $dbh->selectrow_array('SELECT ' . $dbh->quote(q{a'b\c})), q{a'b\c}, 'makes the library quote for SQLite';
    is error_of($dbh, $_), 1045, "rejects $_"
        for 'SET SESSION wait_timeout = 5', 'SELECT NOW()', 'LOAD MYSQL SERVERS FROM RUNTIME',
        'LOAD MYSQL SERVERS TO RUNTIME; SAVE MYSQL SERVERS TO DISK', q{UPDATE mysql_servers SET status = 'OFFLINE'},
        'INSERT INTO mysql_servers SELECT * FROM mysql_servers';
};

subtest 'the layers' => sub {
    set_status(20, 'SHUNNED');
    $proxy->admin('SAVE MYSQL SERVERS FROM RUNTIME');
    is layout('mysql_servers'), '10 server1 ONLINE, 20 server2 ONLINE', 'SHUNNED is saved as ONLINE';
    set_status(20, 'OFFLINE_HARD');
    $proxy->admin('save mysql servers to mem;');
    is layout('mysql_servers'), '10 server1 ONLINE', 'OFFLINE_HARD is not saved at all';
    $proxy->restart;
    is layout, '10 server1 ONLINE, 20 server2 ONLINE', 'a restart goes back to the disk';
};

subtest 'the data port' => sub {
    my ($client, $other) = map { $proxy->client } 1 .. 2;
    is $client->selectrow_array('SELECT @@server_id'), 2,    'a reader reads';
    is insert($client),                                0,    'the writer writes';
    is error_of($client, 'DELETE FROM app.none'),      1146, 'errors come back';
    $first->sql("KILL $_") for $first->column(q{SELECT id FROM information_schema.processlist WHERE user = 'app'});
    is insert($client), 0, 'a dead idle connection is replaced';

    $client->begin_work;
    insert($client);
    set_status(10, 'OFFLINE_SOFT');
    is writer_pool->{ConnUsed},                        1, 'a transaction holds a connection';
    is $client->selectrow_array('SELECT @@server_id'), 1, 'and stays on it';
    $other->do('DELETE FROM app.writes', { async => 1 });
    $client->commit;
    is_deeply [writer_pool->@{qw(ConnUsed ConnFree)}], [0, 0], 'which is dropped at the end';
    ok !$other->mysql_async_ready, 'a new statement waits';
    set_status(10, 'ONLINE');
    is $other->mysql_async_result, 3, 'until there is a writer';

    $client->do('BEGIN');
    $proxy->admin('SET mysql-connect_timeout_server_max = 300', 'LOAD MYSQL VARIABLES TO RUNTIME');
    set_status(10, 'OFFLINE_HARD');
    ok insert($client), 'OFFLINE_HARD breaks a transaction';
    is insert($other), 9001, 'the wait has an end';
    $proxy->restart;
};

subtest 'the monitor' => sub {
    $second->sql('SET GLOBAL read_only = 0');
    becomes '10 server1 ONLINE, 10 server2 ONLINE, 20 server2 ONLINE', 'a writable reader becomes a writer too';
    $first->sql('SET GLOBAL read_only = 1');
    becomes '10 server2 ONLINE, 20 server1 ONLINE, 20 server2 ONLINE', 'a read-only writer becomes a reader';
    is layout('mysql_servers'), '10 server1 ONLINE, 20 server2 ONLINE', 'at runtime only';
    $proxy->admin('SAVE MYSQL SERVERS FROM RUNTIME');
    set_status(10, 'OFFLINE_SOFT');
    $second->sql('SET GLOBAL read_only = 1');
    becomes '20 server1 ONLINE, 20 server2 ONLINE', 'an OFFLINE_SOFT row goes too, if the server has another';
    $first->sql('SET GLOBAL read_only = 0');
    becomes '10 server1 ONLINE, 20 server1 ONLINE, 20 server2 ONLINE', 'a writer again';
    $first->freeze;
    becomes '20 server1 ONLINE, 20 server2 ONLINE', 'a silent writer is taken for read-only';
    $first->thaw;
};

$proxy->freeze;
ok !DBI->connect("dbi:mysql:host=$host;port=$port;mysql_connect_timeout=1", '', '', { PrintError => 0 })
    && DBI->err != 1045,
    'frozen, it is silent';
$proxy->thaw;
ok log_in($proxy->password), 'thawed, it answers';

done_testing;
