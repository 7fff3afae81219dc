package Regent::Service::SpareAckers;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Finds an acker for a primary whose commits wait for one.

use List::Util 'first';
use Regent::Act::Gate;
use Regent::Decide::Ackers 'spare_ackers';
use Regent::Operation::Part::Reconnection 'enlist';
use Regent::Util::Async qw(failure_of now);
use Regent::Util::Error 'error_text';

use Class::Tiny qw(cluster manager), { gate => sub ($self) { Regent::Act::Gate->new(cluster => $self->cluster) } };

use constant RETRY_SECONDS => 3;

async sub enlist_one ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    my $row     = first { now >= ($self->{retry_at}{ $_->{id} } // 0) } spare_ackers($snapshot, $primary);
    return if !$row || $self->manager->operation;
    $self->{retry_at}{ $row->{id} } = now + RETRY_SECONDS;
    my $error = await failure_of(enlist($self->gate, $row, commits_wait => 1));
    return $cluster->alert(
          "acker $row->{id}" => $error
        ? "$row->{id} is not made an acker of the stalled $primary->{id}: " . error_text($error)
        : "$row->{id} was connected anew, as an acker of the stalled $primary->{id}"
    );
}

1;
