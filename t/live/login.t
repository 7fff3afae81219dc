#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use lib 't/lib';

# Logging in, where the driver's client library makes a difference. xt/drivers.t runs this with each library.

use Test::More;
use Regent::Node::Client;
use Regent::Server::Login 'log_in';
use Regent::Test;
use Regent::Test::Case;
use Regent::Test::Util qw(certificates end_process patience run_or_die spawn);

# Some libraries check no name on 127.0.0.1.
use constant IP => '127.0.0.2';

sub status_with ($box, %settings) { return $box->write_config(%settings)->regent('status', '--json') }

sub reaches ($status, $expected, $name) {
    local $Test::Builder::Level = $Test::Builder::Level + 1;
    my @servers = $status->json->{servers}->@*;
    return is_deeply([map { defined $_->{read_only} ? 1 : 0 } @servers], $expected, $name) || diag $status->output;
}

sub certificate_for ($tls, $name, $subject) {
    run_or_die(
        qw(openssl req -x509 -nodes -days 2 -subj /O=Test),
        -key => "$tls/server.key",
        -out => "$tls/$name.pem",
        '-CA', "$tls/ca.pem", '-CAkey', "$tls/ca.key",
        -addext => "subjectAltName=$subject",
        -addext => 'basicConstraints=CA:FALSE'
    );
    return { ssl_cert => "$tls/$name.pem", ssl_key => "$tls/server.key" };
}

scenario 'a certificate is verified as the config says' => sub {
    my ($tls, $foreign) = map { certificates() } 1, 2;
    my $box = cluster(
        ssh  => 0,
        ip   => IP,
        each => {
            server1 => certificate_for($tls, own   => 'IP:' . IP),
            server2 => certificate_for($tls, other => 'DNS:other.example'),
            server3 => { ssl => 0 },
        }
    );
    reaches status_with($box, ssl => 1), [1, 1, 0], 'ssl=1 takes any certificate, but needs one';
    reaches status_with($box, ssl => undef, ssl_ca => "$foreign/ca.pem"), [0, 0, 0], 'ssl_ca refuses another authority';
    reaches status_with($box, ssl_ca => "$tls/ca.pem"),                   [1, 0, 0], 'and another name';
    reaches status_with($box, ssl_verify_server_cert => 0),               [1, 1, 0], 'unless that check is turned off';

    my $account =
        { ip => IP, port => ($box->databases)[0]->port, user => 'regent', password => $box->password, ssl => 1 };
    local $SIG{CHLD} = sub { };
    my $pest   = spawn([$^X, '-e', 'select undef, undef, undef, 0.003 while kill CHLD => $ARGV[0]', $$]);
    my @errors = grep { length } map {
        eval { log_in($account); '' }
            // "$@"
    } 1 .. 200;
    end_process($pest);
    is_deeply \@errors, [], 'a child that ends during a login does not spoil it';
};

scenario 'caching_sha2_password works without TLS while the cache is empty' => sub {
    my $box = cluster(software => '8.4', gtid => 1, size => 2, ssh => 0, options => { tls_version => q{''} });
    my ($primary, $replica) = $box->databases;

    # A key of its own, since a library may hold on to the first that it is given.
    $replica->crash;
    $replica->datadir->child("${_}_key.pem")->remove for qw(private public);
    $replica->start;
    my $status = status_with($box);
    reaches $status, [1, 1], 'both servers are reached';
    unlike $status->output, qr/deprecated/, 'and the library says nothing';

    $_->local_sql('FLUSH LOCAL PRIVILEGES') for $box->databases;
    my $client = Regent::Node::Client->new(
        $primary->software->tool('mysql'),
        { host => $primary->ip, port => $primary->port, user => 'regent', password => $box->password },
        'SELECT 1 AS one'
    );
    is_deeply $client->rows(patience), [{ one => 1 }], q{so is one by the host's client, which the guard uses};
    reaches status_with($box, password => 'wrong'), [0, 0], 'but none with a wrong password';
};

done_testing;
