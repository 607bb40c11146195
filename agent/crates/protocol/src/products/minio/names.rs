//! MinIO's numbers, paths and errors for calls between its nodes.

/// The grid's handlers, by number, as they have been since 2024. The first stands for any other.
pub const HANDLERS: &str = "\
    Call Lock RLock Unlock RUnlock Refresh ForceUnlock WalkDir StatVol DiskInfo NSScanner ReadXL \
    ReadVersion DeleteFile DeleteVersion UpdateMetadata WriteMetadata CheckParts RenameData \
    RenameFile ReadAll ServerVerify Trace Listen DeleteBucketMetadata LoadBucketMetadata \
    ReloadSiteReplicationConfig ReloadPoolMeta StopRebalance LoadRebalanceMeta \
    LoadTransitionTierConfig DeletePolicy LoadPolicy LoadPolicyMapping DeleteServiceAccount \
    LoadServiceAccount DeleteUser LoadUser LoadGroup HealBucket MakeBucket HeadBucket \
    DeleteBucket GetMetrics GetResourceMetrics GetMemInfo GetProcInfo GetOSInfo GetPartitions \
    GetNetInfo GetCPUs ServerInfo GetSysConfig GetSysServices GetSysErrors GetAllBucketStats \
    GetBucketStats GetSRMetrics GetPeerMetrics GetMetacacheListing UpdateMetacacheListing \
    GetPeerBucketMetrics StorageInfo ConsoleLog ListDir GetLocks BackgroundHealStatus \
    GetLastDayTierStats SignalService GetBandwidth WriteAll ListBuckets RenameData RenameData \
    CheckParts RenamePart ClearUploadID CheckParts RestoreCapability";

/// By the last part of the path. Older releases spell it out.
pub const REST_METHODS: [(&str, &str); 36] = [
    ("afile", "AppendFile"),
    ("cfile", "CreateFile"),
    ("cln", "CleanAbandonedData"),
    ("commitbinary", "CommitBinary"),
    ("dblk", "DeleteBulk"),
    ("devnull", "DevNull"),
    ("downloadprofilingdata", "DownloadProfilingData"),
    ("drivespeedtest", "DriveSpeedTest"),
    ("dvers", "DeleteVersions"),
    ("getreplicationmrf", "GetReplicationMRF"),
    ("health", "Health"),
    ("netperf", "Netperf"),
    ("rfile", "ReadFile"),
    ("rfilest", "ReadFileStream"),
    ("rmpl", "ReadMultiple"),
    ("rps", "ReadParts"),
    ("rver", "ReadVersion"),
    ("rxl", "ReadXL"),
    ("sfile", "StatInfoFile"),
    ("speedtest", "SpeedTest"),
    ("startprofiling", "StartProfiling"),
    ("vfile", "VerifyFile"),
    ("appendfile", "AppendFile"),
    ("cleanabandoned", "CleanAbandonedData"),
    ("createfile", "CreateFile"),
    ("deleteverions", "DeleteVersions"),
    ("listdir", "ListDir"),
    ("readall", "ReadAll"),
    ("readfile", "ReadFile"),
    ("readfilestream", "ReadFileStream"),
    ("readmultiple", "ReadMultiple"),
    ("readversion", "ReadVersion"),
    ("readxl", "ReadXL"),
    ("statfile", "StatInfoFile"),
    ("verifyfile", "VerifyFile"),
    ("writeall", "WriteAll"),
];

/// What a healthy cluster answers, by its text.
pub const REFUSALS: [(&str, &str); 8] = [
    ("context canceled", "context_canceled"),
    ("file name too long", "file_name_too_long"),
    ("file not found", "file_not_found"),
    ("file version not found", "file_version_not_found"),
    ("path not found", "path_not_found"),
    ("volume already exists", "volume_already_exists"),
    ("volume is not empty", "volume_is_not_empty"),
    ("volume not found", "volume_not_found"),
];

pub const FAULTS: [(&str, &str); 9] = [
    ("drive access denied", "drive_access_denied"),
    ("drive is faulty", "drive_is_faulty"),
    ("drive not found", "drive_not_found"),
    ("drive path full", "drive_path_full"),
    ("file access denied", "file_access_denied"),
    ("file is corrupted", "file_is_corrupted"),
    ("remote disconnected", "remote_disconnected"),
    ("remote drive is faulty", "remote_drive_is_faulty"),
    ("unformatted drive found", "unformatted_drive_found"),
];
