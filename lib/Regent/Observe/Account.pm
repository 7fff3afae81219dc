package Regent::Observe::Account;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The replication password, for a server that has never been a replica of this cluster, or has forgotten it.
# MHA configs often leave repl_password out, and then it is read from a replica. It is kept in memory only.

use Exporter 'import';
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(replication_password working_password);

async sub replication_password ($cluster, $snapshot, $source_id) {
    return $cluster->server($source_id)->config->{repl_password} // (await working_password($cluster, $snapshot))
        // fail(refused =>
            'the replication password is needed to make a primary a replica, and no replica gives it. Set repl_password'
        );
}

# The one that the replicas use.
async sub working_password ($cluster, $snapshot) {
    for my $row (grep { $_->{channel} } $snapshot->{servers}->@*) {
        my $stored = await $cluster->server($row->{id})->stored_password($row->{channel}, $cluster->node($row->{id}))
            ->else_done(undef);
        return $cluster->learned_password($stored) if defined $stored;
    }
    return $cluster->learned_password;
}

1;
