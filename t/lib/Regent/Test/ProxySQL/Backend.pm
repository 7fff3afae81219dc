package Regent::Test::ProxySQL::Backend;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A connection to a database server.

use DBI;
use Future;
use IO::Async::Loop;
use Regent::Test::ProxySQL::Packet qw(AUTOCOMMIT CAPABILITIES COM_INIT_DB COM_QUERY IN_TRANSACTION NATIVE_PASSWORD UTF8
    error_code is_eof is_ok scramble status_of);
use Regent::Test::ProxySQL::Wire;
use Socket qw(SOCK_STREAM getaddrinfo);

use Class::Tiny qw(hostname port wire is_busy), { status => AUTOCOMMIT, schema => '' };

use constant { SHA2_IS_CACHED => "\x01\x03", SHA2_IS_NOT_CACHED => "\x01\x04" };

sub is_closed      ($self) { return !$self->wire || $self->wire->is_closed }
sub close          ($self) { return $self->wire && $self->wire->close }
sub in_transaction ($self) { return $self->status & IN_TRANSACTION }

sub within ($self, $seconds, $future) {
    my $timeout = IO::Async::Loop->new->delay_future(after => $seconds)->then_fail("no answer\n", 'timeout');
    return Future->wait_any($future, $timeout)->on_fail(sub (@) { $self->close });
}

sub log_in ($self, $user, $password, $seconds) { return $self->within($seconds, $self->_log_in($user, $password)) }

# Resolves to the packets of the answer.
sub query ($self, $sql) { return $self->_command(COM_QUERY . $sql) }

# Gives the connection a client's settings first.
async sub query_as ($self, $sql, $schema, $autocommit) {
    if (length $schema && $schema ne $self->schema) {
        my ($answer) = await $self->_command(COM_INIT_DB . $schema);
        return $answer if error_code($answer);
        $self->schema($schema);
    }
    await $self->query("SET autocommit = $autocommit") if $autocommit xor $self->status & AUTOCOMMIT;
    return await $self->query($sql);
}

async sub _command ($self, $packet) {
    $self->is_busy(1);
    $self->wire->send_command($packet);
    my @answer = await $self->wire->receive;
    my $eofs   = is_ok($answer[0]) ? 0 : 2;
    while ($eofs && !error_code($answer[-1])) {
        push @answer, await $self->wire->receive;
        $eofs-- if is_eof($answer[-1]);
    }
    $self->status(status_of($answer[-1])) if !error_code($answer[-1]);
    $self->is_busy(0);
    return @answer;
}

async sub _log_in ($self, $user, $password) {
    my $answer = await $self->_shake_hands($user, $password);
    if ($answer eq SHA2_IS_NOT_CACHED) {
        $self->close;
        $self->_fill_sha2_cache($user, $password);
        $answer = await $self->_shake_hands($user, $password);
    }
    $answer = await $self->wire->receive if $answer eq SHA2_IS_CACHED;
    die "the login is refused\n"         if !is_ok($answer);
    return;
}

async sub _shake_hands ($self, $user, $password) {
    my (undef, @addresses) = getaddrinfo($self->hostname, $self->port, { socktype => SOCK_STREAM });
    my $socket   = await IO::Async::Loop->new->connect(addrs => \@addresses);
    my $wire     = $self->wire(Regent::Test::ProxySQL::Wire->new(socket => $socket));
    my $greeting = await $wire->receive;
    return $greeting if error_code($greeting);
    my (undef, @salt) = unpack 'x Z* x4 a8 x19 a12', $greeting;
    my $proof = scramble(NATIVE_PASSWORD, $password, join '', @salt);
    $wire->send(pack 'V V C x23 Z* C/a Z*', CAPABILITIES, 1 << 24, UTF8, $user, $proof, NATIVE_PASSWORD);
    my $answer = await $wire->receive;
    return $answer if ord($answer) != 0xfe;
    my ($plugin, $new_salt) = unpack 'x Z* a20', $answer;
    $wire->send(scramble($plugin, $password, $new_salt));
    return await $wire->receive;
}

# MySQL 8 wants RSA or TLS for an account's first login, which is left to the client library.
sub _fill_sha2_cache ($self, $user, $password) {
    my $source =
        "dbi:mysql:host=$self->{hostname};port=$self->{port};mysql_connect_timeout=1;mysql_get_server_pubkey=1";
    return DBI->connect($source, $user, $password, { PrintError => 0 });
}

1;
