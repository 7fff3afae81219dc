package Regent::Test::Traffic;

use v5.26;
use warnings;
use experimental 'signatures';

# A watched sandbox behind a proxy, and clients that count every error.

use Exporter 'import';
use Test::More;
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::HAProxy;
use Regent::Test::ProxySQL;

our @EXPORT_OK = qw(put_behind clients_of writer_behind await_writer switch_under_load);

# $kind is HAProxy or ProxySQL. Starts so many, and tells Regent of them.
sub put_behind ($box, $kind, $count = 1) {
    my @proxies =
        map { "Regent::Test::$kind"->start($box, $kind eq 'ProxySQL' ? (follows_read_only => 1) : ()) } 1 .. $count;
    my %settings = ("publish_\L$kind" => join ', ', map { $_->admin_address } @proxies);
    my $proxy    = $proxies[0];
    @settings{ map { "proxysql_$_" } qw(user password writer_hostgroup reader_hostgroup) } =
        map { $proxy->$_ } qw(user password writer reader)
        if $kind eq 'ProxySQL';
    $box->write_config(hold_timeout => 10, %settings);
    return @proxies;
}

# Behind HAProxy they connect for each request; behind ProxySQL they stay.
sub clients_of ($box, $proxy, $count = 4) {
    my $is_haproxy = $proxy->isa('Regent::Test::HAProxy');
    return Regent::Test::Writer->start(
        $box->directory, [([$proxy->address]) x $count],
        reconnect => $is_haproxy,
        reads     => $is_haproxy ? $proxy->read_address : $proxy->address,
        pause     => 0.02,
        retry     => 0.02,
        map { $_ => 1 } qw(transactions counts_failures)
    );
}

sub writer_behind ($box, $proxy) {
    return $box->database(($box->databases)[$proxy->client->selectrow_array('SELECT @@server_id FOR UPDATE') - 1]);
}

sub await_writer ($box, $proxy, $database) {
    return wait_until "the proxy sends writes to $database", sub { writer_behind($box, $proxy) eq $database };
}

# Returns the clients, stopped.
sub switch_under_load ($box, $proxy, $switches, $workers = 4) {
    my $clients = clients_of($box, $proxy, $workers);
    my @exits;
    for (1 .. $switches) {
        $clients->await_acks(2 * $workers);
        push @exits, $box->regent('switch', '--yes')->exit_code;
    }
    $clients->await_acks(2 * $workers);
    $clients->stop;
    is_deeply \@exits, [(0) x $switches], "$switches switches";
    my ($primary, @replicas) = $box->roles;
    is scalar($clients->missing_on($primary)), 0, 'lose no write';
    is_intact($box, primaries => [$primary], replicas => \@replicas);
    return $clients;
}

1;
