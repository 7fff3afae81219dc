package Regent::State::Store;

use v5.26;
use warnings;
use experimental 'signatures';

# A cluster's documents (state, journal, history) as JSON files in a private directory. A write is atomic,
# and on disk when it returns.

use Fcntl qw(LOCK_EX LOCK_NB LOCK_SH O_RDONLY);
use IO::Handle;
use Path::Tiny 'path';
use POSIX 'strftime';
use Regent::State::Shape 'flaw_in';
use Regent::Util::Error 'fail';
use Regent::Util::Json qw(from_json to_json);
use Regent::Util::Reserve 'is_disk_full';

use Class::Tiny 'directory', { reserve => sub ($self) { Regent::Util::Reserve->new(directory => $self->directory) } };

use constant { FORMAT => 1, LARGEST => 64 * 1024 * 1024, PROBE_BYTES => 16 * 1024, SPARES_FOR_THE_JOURNAL => 3 };

# What a damaged document takes with it.
my %HELD = (
    state   => 'any pause, cooldown and scheduled switch, and the list of deposed primaries',
    journal => 'an unfinished operation, which may have moved the address or changed settings on the servers',
    history => 'the record of one past operation',
);

sub held_in ($name) { return $HELD{ $name =~ s/-.*//sr } // 'nothing that matters' }

# The error's code is 'damaged'.
sub fail_as_damaged ($name, $origin, $flaw) {
    my $remedy = $name =~ /\Ahistory/ ? '' : '. Restore it; or check the servers by hand, and then move it away';
    return fail(usage => "$origin is damaged: $flaw. It held ${\ held_in($name)}$remedy", code => 'damaged');
}

# A later format may have any shape.
sub decode_document ($name, $text, $origin) {
    my $document = eval { from_json($text) } // fail_as_damaged($name, $origin, 'it is not valid JSON, or is empty');
    my $format   = ref $document eq 'HASH' && $document->{format} || 0;
    fail(usage => "$origin has format $format, from a later Regent. Upgrade this one.")
        if $format =~ /\A[\d.]+\z/a && $format > FORMAT;
    my $flaw = flaw_in($name, $document) // return $document;
    return fail_as_damaged($name, $origin, $flaw);
}

sub encode_document ($document) { return to_json({ %$document, format => FORMAT }) . "\n" }

sub file_of ($self, $name) { return $self->directory . "/$name.json" }

sub get ($self, $name) {
    return Future->call(sub () {
        my $text = $self->text_of($name);
        Future->done(defined $text ? decode_document($name, $text, $self->file_of($name)) : undef);
    });
}

sub text_of ($self, $name) {
    my $file = $self->file_of($name);
    return if !-e $file && $!{ENOENT};

    # Reading a FIFO would never end.
    fail_as_damaged($name, $file, 'it is not a plain file') if -e _ && !-f _;
    fail_as_damaged($name, $file, 'it is far too large')    if (-s _ // 0) > LARGEST;
    return
        eval { path($file)->slurp_raw } // fail(usage => "cannot read $file: $!. Run Regent as the user who owns it.");
}

sub put ($self, $name, $document) {
    return Future->call(sub () { $self->put_text($name, encode_document($document)) });
}

sub put_text ($self, $name, $text) {
    my $file    = $self->file_of($name);
    my $written = $self->_write_aside($name, $text);
    my $is_put  = $written && $self->reserve->recycling($file, sub () { rename $written, $file });
    $self->{failure} = $is_put ? undef : "cannot write $file: $!";
    if (!$is_put) {
        unlink "$file.new";
        fail(store => $self->{failure});
    }
    $self->_sync_directory;
    return Future->done;
}

# For a file that is meant for people.
sub put_file ($self, $path, $text) {
    my $is_written = eval { path($path)->spew_raw($text); 1 };
    return $is_written ? Future->done : fail(store => "cannot write $path: $!. Make room on the manager's disk");
}

sub remove ($self, $name) {
    my $file = $self->file_of($name);
    $self->reserve->recycling($file, sub () { unlink $file });
    $self->_sync_directory;
    return Future->done;
}

# Keeps a damaged document under another name, to which it resolves.
sub set_aside ($self, $name) {
    my $file = $self->file_of($name);
    my $kept = "$file.damaged-" . strftime '%Y%m%d-%H%M%S', gmtime;
    $kept .= '+' while -e $kept;
    rename $file, $kept or return Future->fail(Regent::Util::Error->new(store => "cannot rename $file: $!"));
    return Future->done($kept);
}

sub files_set_aside ($self) {
    return map { $self->directory . "/$_" } grep { /\.json\.damaged-/ } $self->_listing;
}

# Resolves to whether a good copy has taken the place of a damaged document. Files have none.
sub restore ($self, $name) { return Future->done(0) }

# Why the directory cannot be written, or only by using up the reserve. Tries it, so the answer is fresh.
sub write_trouble ($self) {
    my $directory = $self->directory;
    return if !-d $directory && !$self->{claim};

    # Whoever has the claim can try the very name that a failover will need.
    my $probe      = $self->{claim} ? $self->file_of('journal') . '.new' : "$directory/probe-$$";
    my $handle     = _created($probe);
    my $is_written = $handle && print({$handle} ' ' x PROBE_BYTES) && $handle->flush;
    my ($why, $is_full) = ("$!", is_disk_full());
    close $handle if $handle;
    unlink $probe;
    return $self->{failure} if $is_written;
    return "cannot write in $directory: $why. No failover can start without its journal. Make the directory writable"
        if !$is_full;
    return
        sprintf q{cannot write in %s: %s. A failover has only the reserve, with %d kB for rescued transactions.}
        . q{ Make room on the manager's disk}, $directory, $why, $self->reserve->bytes_left / 1024;
}

sub has_file ($self, $path) { return -s $path }

sub names ($self, $prefix) {
    return Future->done(sort map { /\A(\Q$prefix\E.*)\.json\z/s } $self->_listing);
}

# Makes the directory, and keeps every other Regent out of it for as long as this process lives.
sub claim ($self) {
    return 1 if $self->{claim};
    my $directory = $self->directory;
    eval { path($directory)->parent->mkpath; 1 } and (mkdir($directory, oct 700) or $!{EEXIST})
        or fail(usage => "cannot create $directory: $!. Set manager_workdir to a directory that this user may write.");
    my ($mode, $owner) = (stat $directory)[2, 4];
    fail(usage =>
            "$directory belongs to another user, or others may write to it. Run Regent as its owner, or change manager_workdir."
    ) if $owner != $> || $mode & oct 22;

    open my $claim, '>>', "$directory/lock" or fail(usage => "cannot write in $directory: $!"); ## no critic (BriefOpen)
    return 0 if !flock $claim, LOCK_EX | LOCK_NB;
    truncate $claim, 0;
    return !!($self->{claim} = $claim);
}

# A command leaves its process id in the lock, for `regent abort`. Without room for that, it can still work.
sub claim_for_command ($self) {
    return 0 if !$self->claim;
    truncate $self->{claim}, 0;
    syswrite $self->{claim}, $$;
    return 1;
}

# The process id of the command that holds the directory now.
sub claiming_command ($self) {
    open my $claim, '<', $self->directory . '/lock' or return;
    my $pid = flock($claim, LOCK_SH | LOCK_NB) ? undef : readline $claim;
    close $claim;
    return ($pid // '') =~ /\A([1-9]\d*)\z/a ? $1 : undef;
}

sub _listing ($self) {
    opendir my $listing, $self->directory or return;
    return readdir $listing;
}

sub _created ($path) {
    open my $handle, '>:raw', $path or return;
    return $handle;
}

# Returns the path of a synced file that holds the text. History is never rewritten, so it would not give a spare back.
sub _write_aside ($self, $name, $text) {
    my ($path, $reserve) = ($self->file_of($name) . '.new', $self->reserve);
    my $handle = _created($path);
    my $length = $handle && syswrite $handle, $text;
    return $path if ($length // 0) == length $text && $handle->sync && close $handle;

    # A short write is how a disk fills up, and sets no error.
    my $is_short = $length && $length < length $text;
    return if !$is_short && !is_disk_full();
    unlink $path;
    my $spare = $reserve->write_spare($text, $name =~ /\Ahistory-/ ? SPARES_FOR_THE_JOURNAL : 0);
    return $spare if $spare;

    $handle = $reserve->create($path);
    return $handle && $reserve->append($handle, $text) && $handle->sync && close($handle) && $path;
}

sub _sync_directory ($self) {
    sysopen my $handle, $self->directory, O_RDONLY or fail(store => 'cannot open ' . $self->directory . ": $!");
    $handle->sync or fail(store => 'cannot sync ' . $self->directory . ": $!");
    return;
}

1;
