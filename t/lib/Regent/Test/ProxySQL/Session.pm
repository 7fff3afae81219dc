package Regent::Test::ProxySQL::Session;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A client of the data port. It holds a server's connection only for a statement or a transaction.

use IO::Async::Loop;
use Regent::Test::ProxySQL::Packet qw(AUTOCOMMIT error_code error_packet ok_packet result_packets);
use Time::HiRes 'time';

use Class::Tiny qw(runtime writer reader schema is_broken), { autocommit => 1 };

# The server is read-only, not ready, or shutting down.
my %IS_WORTH_RETRY = map { $_ => 1 } 1290, 1047, 1053;

sub status ($self) { return $self->{backend} ? $self->{backend}->status : $self->autocommit * AUTOCOMMIT }

sub finish ($self) {
    my ($server, $backend) = delete @$self{qw(server backend)};
    return $backend && $server->give_back($backend);
}

async sub query ($self, $sql, $client) {
    $self->autocommit(0 + $1) if $sql =~ /\A\s*SET autocommit\s*=\s*([01])/i;
    my @answer = await($self->{backend} ? $self->_forward($sql, $self->autocommit) : $self->_route($sql, $client));
    return @answer if @answer;
    $self->is_broken(1);
    return error_packet(2013, 'HY000', 'Lost connection to MySQL server during query');
}

sub _own_answer ($self, $sql) {
    return result_packets($self->status, ['@@version_comment'], [['(ProxySQL)']])
        if lc $sql eq 'select @@version_comment limit 1';
    return $sql =~ /\A\s*(?:SET autocommit|SET NAMES|COMMIT|ROLLBACK)\b/i ? ok_packet($self->status) : ();
}

# Outside a transaction a statement is sent again if its connection breaks, even a write.
async sub _route ($self, $sql, $client) {
    my @answer = $self->_own_answer($sql);
    return @answer if @answer;
    my $is_read   = $sql =~ /\A\s*SELECT\b(?!.*FOR UPDATE)/is;
    my $hostgroup = $is_read ? $self->reader : $self->writer;
    for my $try (0 .. $self->runtime->variable('query_retries_on_failure')) {
        return $self->_timeout_error($hostgroup) if !await $self->_acquire($hostgroup, $client);
        @answer = await $self->_forward($sql, $is_read ? 1 : $self->autocommit);
        last if @answer && ($self->{backend} || !$IS_WORTH_RETRY{ error_code($answer[0]) });
    }
    return @answer;
}

async sub _acquire ($self, $hostgroup, $client) {
    my $deadline = time + $self->runtime->seconds('connect_timeout_server_max');
    while (time < $deadline && !$client->is_closed) {
        my $server = $self->{server} = $self->runtime->pick($hostgroup);
        return 1 if $server and $self->{backend} = await $server->take;
        await IO::Async::Loop->new->delay_future(after => 0.02);
    }
    return 0;
}

# Resolves to the server's answer, or to nothing if the connection broke.
async sub _forward ($self, $sql, $autocommit) {
    my ($server, $backend) = @$self{qw(server backend)};
    $backend->close if $server->status eq 'OFFLINE_HARD';
    $server->counts->{Queries}++;
    my @answer = await $backend->query_as($sql, $self->schema, $autocommit)->else_done;
    $self->finish if !@answer || !$backend->in_transaction;
    return @answer;
}

sub _timeout_error ($self, $hostgroup) {
    my $waited = $self->runtime->variable('connect_timeout_server_max');
    return error_packet(9001, 'HY000',
        "Max connect timeout reached while reaching hostgroup $hostgroup after ${waited}ms");
}

1;
