package Regent::Node::Purge;

use v5.26;
use warnings;
use experimental 'signatures';

# Removes relay logs that no replica can need any more.
#
# The server can only purge all that it has applied. So every file gets a second name first, which also spares
# the applier the slow deletion of large files; afterwards the needed ones get their own names back. The server
# has then forgotten them, and a later purge deletes them.

use Regent::Node::Binlog::RelayFiles;
use Regent::Util::Error 'fail';

use Regent::Node::System 'slurp';
use Regent::Position::File qw(compare_positions file_number position position_text);

use constant { LOCK => 'MHA_Master_High_Availability_Failover', SECOND_NAME => '.regent-keep-' };

# %options: server (a Regent::Node::LocalServer), workdir, force, disable (turn relay_log_purge off), say (a sub).
sub run ($class, %options) {
    my $self     = bless {%options}, $class;
    my $server   = $self->{server};
    my @channels = grep { $_->{applier} } $server->channels or fail(refused => 'this server is not a replica');
    fail(refused => 'the server is not on this host, or its relay logs cannot be seen')
        if grep { !-e "$_->{directory}/$_->{applier}{file}" } @channels;
    return $self->{say}->(' relay_log_purge is enabled. Exit.') if $server->settings->{purges} && !$self->{disable};

    my %keep = map { $self->_files_of($_, $self->_first_needed($_)) } @channels;
    local @SIG{qw(INT TERM HUP)} = ('IGNORE') x 3;
    for my $path (keys %keep) {
        link $path, _second_name($path)
            or $!{EEXIST}
            or fail(refused => "cannot link $path: $!. Run this as root or as the server's user");
    }
    my $is_purged = eval { $self->_let_server_purge(@channels) };
    my $error     = $@;

    # A change of source discards the relay logs, and they must not come back.
    my $sources = sub (@list) {
        join ' ', map { $_->{source_id} } @list;
    };
    my $is_same = $sources->(@channels) eq (eval { $sources->($server->channels) } // '');
    unlink map { _second_name($_) } keys %keep if !$is_same;
    my $removed = $is_same && $self->_settle(\%keep, $is_purged);
    fail(refused => 'the replica changed its source meanwhile') if !$is_same;
    die $error                                                  if !$is_purged;
    return $self->{say}->("Removed $removed relay log files; " . (keys(%keep) - $removed) . ' are kept.');
}

sub _second_name ($path) { return $path =~ s{([^/]+)\z}{${\ SECOND_NAME}$1}r }

# path => whether it is kept. Those that the server still lists are for the server to remove.
sub _files_of ($self, $channel, $first_needed) {
    my ($directory, $base) = ($channel->{directory}, $channel->{applier}{file} =~ s/\d+\z//r);
    opendir my $listing, $directory or fail(unreadable => "cannot list $directory: $!");
    return map { ("$directory/$_" => file_number($_) >= $first_needed) } grep { /\A\Q$base\E\d+\z/ } readdir $listing;
}

# A monitor leaves a note of the position that every replica has applied. An old note only keeps more.
sub _first_needed ($self, $channel) {
    my $applying = file_number($channel->{applier}{file});
    return $applying + 1 if $self->{force};
    my $prefix = $self->{server}->settings->{server_id} . " $channel->{source_id} ";
    my @notes  = grep { index($_, $prefix) == 0 } map { slurp($_) // () } glob qq{"$self->{workdir}"/regent-*/*.needed};
    my ($needed) = sort { compare_positions($a, $b) } map { position(reverse((split ' ', $_, 4)[2, 3])) } @notes;
    fail(refused =>
            "no monitor has left word in $self->{workdir} of what the other replicas have applied, so nothing is removed."
            . ' Start a monitor, set --workdir to its remote_workdir, or use --force')
        if !$needed;

    $self->{say}->('Every replica has applied up to ' . position_text($needed) . '.');
    my $relay = Regent::Node::Binlog::RelayFiles->new(%$channel);
    my $index = eval { $relay->locate($needed)->{index} } // 0;

    # A file that was cut by size takes its binlog's name from an earlier one.
    return file_number($relay->files->[$relay->naming_file($index)]->name);
}

sub _let_server_purge ($self, @channels) {
    my $server = $self->{server};
    my @flush = map { 'FLUSH LOCAL RELAY LOGS FOR CHANNEL ' . q{'} . $_->{name} =~ s/(['\\])/$1$1/gr . q{'} } @channels;
    my ($row) = $server->rows(
        join(';',
            "SET \@locked = GET_LOCK('${\ LOCK}', 0)",
            'SET GLOBAL relay_log_purge = IF(@locked, 1, 0)',
            @flush, 'DO SLEEP(1)',
            'SET GLOBAL relay_log_purge = 0',
            'SELECT @locked AS locked'),
        300
    );
    return $row->{locked} || fail(refused => 'a failover or switch is in progress; nothing was removed');
}

sub _settle ($self, $keep, $is_purged) {
    my %is_listed =
        map { m{([^/\s]+)\s*\z} ? ($1 => 1) : () } map { split /\n/, slurp($_) // '' } $self->_index_files($keep);
    my $removed = 0;
    for my $path (sort keys %$keep) {
        if ($keep->{$path} || !$is_purged) {
            -e $path or link _second_name($path), $path or fail(refused => "cannot restore $path: $!");
        }
        elsif (%is_listed && !$is_listed{ $path =~ s{.*/}{}r }) { unlink $path }
        unlink _second_name($path);
        $removed++ if !-e $path;
    }
    return $removed;
}

sub _index_files ($self, $keep) {
    my %index = map { s/\d+\z/index/r => 1 } keys %$keep;
    return (grep { !-r } keys %index) ? () : keys %index;
}

1;
