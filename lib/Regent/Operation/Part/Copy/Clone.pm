package Regent::Operation::Part::Copy::Clone;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# MySQL 8 and later: the CLONE plugin. The server empties itself first, and stops when the copy is complete.

use parent 'Regent::Operation::Part::Copy';

use Regent::Util::Async qw(background poll value_within);
use Regent::Util::Error qw(error_code error_kind fail);

use constant NOT_SUPERVISED => 3707;

sub method ($self) { return 'the CLONE plugin' }

# Where the donor's binlog stood at the moment that the copy shows. The copy has its GTIDs already.
async sub place ($self) { return { position => await $self->cluster->server($self->target)->cloned_position } }

async sub copy ($self, $donor, $target) {
    my $cluster = $self->cluster;
    my $server  = $cluster->server($self->target);
    my $cloning = background($server->clone_from($cluster->server($self->donor)->config));
    until (await value_within(0.5, $cloning->followed_by(sub { Future->done(1) }))) {
        $self->show_progress((await value_within(1, $server->cloned_bytes)) // 0);
    }
    my $error = $cloning->failure;
    die $error if $error && error_code($error) != NOT_SUPERVISED && error_kind($error) ne 'unreachable';

    # Under a supervisor that it knows of, the server restarts by itself; otherwise it only stops.
    my $node     = $cluster->node($self->target);
    my $has_left = async sub {
        $self->check->();
        !eval { await $node->call(identify => $target->%{qw(pid_file datadir)}) }
    };
    $server->disconnect;
    return if !$error;
    await poll($self->SERVICE_SECONDS, $has_left) or fail(timeout => $self->target . ' did not stop after the copy');
    return await $self->run_service('start_command');
}

1;
