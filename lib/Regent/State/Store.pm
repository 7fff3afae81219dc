package Regent::State::Store;

use v5.26;
use warnings;
use experimental 'signatures';

# A cluster's documents (state, journal, history) as JSON files in a private directory. A write is atomic,
# and on disk when it returns.

use Fcntl qw(LOCK_EX LOCK_NB O_RDONLY);
use IO::Handle;
use Path::Tiny 'path';
use Regent::Util::Error 'fail';
use Regent::Util::Json qw(from_json to_json);

use Class::Tiny 'directory';

use constant FORMAT => 1;

sub decode_document ($text, $origin) {
    my $document = eval { from_json($text) };
    fail(usage => "$origin is damaged. Move it away; Regent then learns the cluster from the servers again.")
        if ref $document ne 'HASH';
    fail(usage => "$origin has format $document->{format}, from a later Regent. Upgrade this one.")
        if ($document->{format} // 0) > FORMAT;
    return $document;
}

sub encode_document ($document) { return to_json({ %$document, format => FORMAT }) . "\n" }

sub get ($self, $name) {
    my $file = $self->_file($name);
    return Future->done(undef) if !-e $file && $!{ENOENT};
    return Future->call(sub () {
        my $text = eval { path($file)->slurp_raw }
            // fail(usage => "cannot read $file: $!. Run Regent as the user who owns it.");
        Future->done(decode_document($text, $file));
    });
}

sub put ($self, $name, $document) {
    return Future->call(sub () {
        my $file = $self->_file($name);
        open my $handle, '>:raw', "$file.new" or fail(store => "cannot write $file: $!");
        print {$handle} encode_document($document);
        ($handle->flush && $handle->sync && close($handle) && rename "$file.new", $file)
            or fail(store => "cannot write $file: $!");
        $self->_sync_directory;
        Future->done;
    });
}

sub remove ($self, $name) {
    unlink $self->_file($name);
    $self->_sync_directory;
    return Future->done;
}

sub has_file ($self, $path) { return -s $path }

sub names ($self, $prefix) {
    my $directory = path($self->directory);
    return Future->done(sort map { $_->basename('.json') }
            $directory->is_dir ? $directory->children(qr/\A\Q$prefix\E.*\.json\z/) : ());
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
    return !!($self->{claim} = $claim);
}

sub _file ($self, $name) { return $self->directory . "/$name.json" }

sub _sync_directory ($self) {
    sysopen my $handle, $self->directory, O_RDONLY or fail(store => 'cannot open ' . $self->directory . ": $!");
    $handle->sync or fail(store => 'cannot sync ' . $self->directory . ": $!");
    return;
}

1;
