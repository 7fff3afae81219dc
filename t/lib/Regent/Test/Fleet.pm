package Regent::Test::Fleet;

use v5.26;
use warnings;
use experimental 'signatures';

# Several two-server clusters under one service.

use Cpanel::JSON::XS 'decode_json';
use HTTP::Tiny;
use Path::Tiny 'tempdir';
use Test::More;
use Regent::Test;
use Regent::Test::Process;
use Regent::Test::Util 'free_port';

use Class::Tiny qw(boxes service),
    { directory => sub { tempdir('regent-XXXXXX') }, port => sub { free_port() }, token => 'a-token-of-some-length' };

sub add ($self, $name, %options) {
    my $box = sandbox(size => 2, gtid => 1, %options, name => $name);
    $box->write_config(
        ping_interval   => undef,
        failure_timeout => undef,
        repl_password   => $box->repl_password,
        ($options{settings} // {})->%*
    );
    symlink $box->config, $self->directory->child("$name.cnf") or die "symlink: $!";
    push $self->{boxes}->@*, $box;
    return $box;
}

sub regent ($self, $verb, @arguments) {
    my $options = ref $arguments[-1] eq 'HASH' ? pop @arguments : {};
    return Regent::Test::Process->start($self->directory,
        ['regent', $verb, '--conf-dir', $self->directory, @arguments], %$options);
}

sub start ($self, @arguments) {
    $self->directory->child('token')->spew($self->token . "\n");
    $self->service($self->regent(
        'monitor',      '--listen',                  '127.0.0.1:' . $self->port,
        '--token-file', $self->directory . '/token', @arguments
    ));
    $self->await_ok(scalar $self->boxes->@*);
    $_->await_memory for $self->boxes->@*;
    return $self->service;
}

sub url ($self, $path = '/') { return 'http://127.0.0.1:' . $self->port . $path }

sub http ($self, $method, $path, %options) {
    return HTTP::Tiny->new(no_proxy => '127.0.0.1', timeout => 30)->request($method, $self->url($path), \%options);
}

sub statuses ($self) { return decode_json($self->http(GET => '/api/clusters')->{content})->{clusters}->@* }

sub await_ok ($self, $count) {
    return wait_until "$count clusters are well", sub {
        $count == grep { $_->{ok} } $self->statuses;
    }, 180;
}

# The primaries of the first clusters die together, under writes.
sub lose_a_rack ($self, $count) {
    my @boxes   = $self->boxes->@*;
    my @hit     = splice @boxes, 0, $count;
    my @writers = map { $_->writer(1, pause => 0.1, retry => 0.02) } @hit;
    my @clients = map { ($_->databases)[0]->session('app', 'app') } @boxes;
    my $seen    = length $self->service->stderr;
    $_->await_acks(2) for @writers;
    kill KILL => map { ($_->databases)[0]->pid } @hit;
    my @records = map { $_->await_operation('failover') } @hit;

    for my $index (0 .. $#hit) {
        is $records[$index]{verdict}{name}, 'lossless', $hit[$index]->name . ' failed over';
        is_intact($hit[$index], writer => $writers[$index], primaries => [$hit[$index]->databases], replicas => []);
    }
    my $log = substr $self->service->stderr, $seen;
    is_deeply [map { $_->name } grep { $_->history || index($log, $_->name . ': ') >= 0 } @boxes], [],
        'the other clusters have no operation and no log line'
        or diag $log =~ /^.*\[(?:warning|error)\].*\n/mg;
    is scalar(grep { $_->do('INSERT INTO app.writes VALUES (0, NULL)') } @clients), scalar @boxes,
        'and their sessions still write';
    return @records;
}

1;
