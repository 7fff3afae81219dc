package Regent::Test::ProxySQL::Server;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A row of the runtime table, with its pool of connections.

use List::Util 'max';
use Regent::Test::ProxySQL::Backend;
use Time::HiRes 'time';

use Class::Tiny qw(runtime row), { free => sub { [] }, taken => sub { {} }, counts => sub { {} } };

sub status  ($self) { return $self->row->{status} }
sub address ($self) { return join ' ', $self->row->@{qw(hostname port)} }
sub used    ($self) { return scalar keys $self->taken->%* }

# OFFLINE_HARD breaks a running statement at once, and an idle transaction at its next statement.
sub set_status ($self, $status) {
    $self->row->{status} = $status;
    delete $self->{shunned_at};
    return if $status eq 'ONLINE';
    $_->close for splice $self->free->@*;
    $_->close for grep { $status eq 'OFFLINE_HARD' && $_->is_busy } values $self->taken->%*;
    return;
}

sub unshun_after ($self, $seconds) {
    return $self->{shunned_at} && time > $self->{shunned_at} + $seconds && $self->set_status('ONLINE');
}

# Resolves to a connection, or to nothing. One that is still logging in counts as used.
async sub take ($self) {
    $self->free([grep { !$_->is_closed } $self->free->@*]);
    my $backend = pop($self->free->@*) // Regent::Test::ProxySQL::Backend->new($self->row->%{qw(hostname port)});
    $self->taken->{$backend}     = $backend;
    $self->counts->{MaxConnUsed} = max $self->used, $self->counts->{MaxConnUsed} // 0;
    return $backend if $backend->wire || await $self->_connect($backend);
    $self->give_back($backend);
    return;
}

sub give_back ($self, $backend) {
    delete $self->taken->{$backend};
    return $backend->close if $self->status ne 'ONLINE' || $backend->is_closed || $backend->in_transaction;
    return push $self->free->@*, $backend;
}

sub statistics ($self) {
    return {
        (
            map { $_ => 0 }
                qw(ConnOK ConnERR MaxConnUsed Queries Queries_GTID_sync Bytes_data_sent Bytes_data_recv Latency_us)
        ),
        $self->counts->%*,
        hostgroup => $self->row->{hostgroup_id},
        srv_host  => $self->row->{hostname},
        srv_port  => $self->row->{port},
        status    => $self->status,
        ConnUsed  => $self->used,
        ConnFree  => scalar $self->free->@*,
    };
}

async sub _connect ($self, $backend) {
    my $seconds = $self->runtime->seconds('connect_timeout_server');
    my $is_in   = await $backend->log_in('app', 'app', $seconds)->then_done(1)->else_done(0);
    $self->counts->{ $is_in ? 'ConnOK' : 'ConnERR' }++;
    $self->_note_failure if !$is_in;
    return $is_in;
}

sub _note_failure ($self) {
    $self->{failures} = [time, grep { $_ > time - 1 } ($self->{failures} // [])->@*];
    return if $self->{failures}->@* < $self->runtime->variable('shun_on_failures') || $self->status ne 'ONLINE';
    $self->set_status('SHUNNED');
    return $self->{shunned_at} = time;
}

1;
